"""The event files: their writer, their reader, and the tab that shows them."""
