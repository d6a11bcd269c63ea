"""An array's raw memory as compiled code sees it: its layout, overlaps and copies."""
