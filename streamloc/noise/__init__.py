"""Camera noise models. `model.py` defines their interface to the solver."""
