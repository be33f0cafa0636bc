"""What a policy costs in quality: a proxy from recorded replies, and a small live task."""
