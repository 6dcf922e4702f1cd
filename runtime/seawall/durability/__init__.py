"""Work that outlasts its process: workflows, workers, and bulk work on files and tables."""
