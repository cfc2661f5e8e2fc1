"""The product as it is installed. `.ci/wheel` runs these."""
