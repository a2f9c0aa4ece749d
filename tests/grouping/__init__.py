"""group_by, run_lengths, repeat and segment_reduce."""
