"""Tables of frequency and attenuation."""
