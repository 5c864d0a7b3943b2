"""Set-up, the signal wrapper and job templates. They import no other part of the project."""
