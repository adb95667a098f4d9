class TrainmedicError(Exception):
    """trainmedic could not do what was asked. The message names the cause."""
