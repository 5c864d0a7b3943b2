"""Scripts that install dependencies and launch jobs on clusters. They do not import hvdarts."""
