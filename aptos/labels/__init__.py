"""Label tables: their layouts, ids, eyes and patients."""
