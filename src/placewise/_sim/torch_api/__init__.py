"""Stand-ins for the parts of torch's API that every kind of GPU shares."""
