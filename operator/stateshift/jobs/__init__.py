"""A manifest as a job for the executor. The controller and the command line enter here."""
