"""Camera and PSF calibration: measurement and storage."""
