"""Reading tables and archives, and writing files atomically."""
