"""Set-up scripts, the launch wrapper and cluster job templates. They do not import hvdarts."""
