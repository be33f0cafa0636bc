import os

# Before torch is imported: its spinning threads make tiny models a hundred times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
