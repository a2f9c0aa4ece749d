"""sort, argsort, lexsort, unique and sort_by."""
