"""The binders, each of which checks the arguments of a family of calls and lists their steps."""
