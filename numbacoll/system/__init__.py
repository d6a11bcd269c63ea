"""What numbacoll needs of the operating system and of the interpreter's lock."""
