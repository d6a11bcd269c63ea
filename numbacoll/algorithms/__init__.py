"""The collectives, each written once as steps for a schedule builder."""
