"""mpi4py's interface on numbacoll, as `from numbacoll.mpi import MPI`. Importing that joins the job."""
