"""What a compiled program holds, for people: as rows of a table, as drawings, and as a page."""
