"""The run protocol: records, locks, writes, recovery and verification. It is independent of tools and stores."""
