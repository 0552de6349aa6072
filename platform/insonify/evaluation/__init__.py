"""`evaluate`: a model's accuracy and calibration on unseen cases."""
