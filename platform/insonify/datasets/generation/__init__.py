"""Generate a dataset on a pool of Ray actors. One such run is called a campaign."""
