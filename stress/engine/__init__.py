"""The child process that loads the models, runs them and checks their outputs."""
