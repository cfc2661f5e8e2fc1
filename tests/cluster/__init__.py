"""Tests on a cluster of network namespaces, and on an S3 server: `make test-slow`."""
