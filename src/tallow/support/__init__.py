"""What any program needs, and nothing about networks: settings, system calls, locks, files and imports."""

import time

IMPORTED_AT = time.time()  # Caches distrust a source file that has changed since.
