"""Point spread function (PSF) models. `model.py` defines their interface to the solver."""
