"""Places requests on workers, by what each has cached and how loaded it is."""
