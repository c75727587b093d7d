"""The suites that `jitrl run --suite NAME` finds."""
