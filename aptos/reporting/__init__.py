"""Results for people to read: text, plots, previews and HTML pages."""
