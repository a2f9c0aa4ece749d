"""group_by, run_lengths, repeat and segment_reduce, which are built from compactions and scans."""
