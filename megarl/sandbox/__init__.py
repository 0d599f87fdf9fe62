"""Run the model's code under bubblewrap or Apptainer. This needs only the standard library of Python 3.10."""
