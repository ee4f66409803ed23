"""`init_distributed`: joining the job that a launcher has started."""
