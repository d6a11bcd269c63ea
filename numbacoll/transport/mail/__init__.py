"""Messages: `records` and `reading` move them, `matching` pairs them with receives, `rounds` drives all."""
