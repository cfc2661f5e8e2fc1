"""`sweep`, saving and sealing often. With DIE_AT_WRITE=n, it is killed during its n-th write to the store."""

import itertools
import os
import signal
import threading

from sweep.cli import main
from sweep.driver import scheduler
from sweep.store import writer

if __name__ == "__main__":
    writer.SEAL_BYTES, writer.COMMIT_SECONDS = 60_000, 0.5
    scheduler.SNAPSHOT_SECONDS = 0.5
    writes, write = itertools.count(1), writer.Writer.write

    def dying(self, path, content):
        if next(writes) == int(os.environ.get("DIE_AT_WRITE", 0)):
            threading.Timer(0.0005, os.kill, (os.getpid(), signal.SIGKILL)).start()
        write(self, path, content)

    writer.Writer.write = dying
    main()
