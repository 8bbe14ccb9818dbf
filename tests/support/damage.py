import os


def damage(path, offset=None):
    """Change one bit, by default in the middle, and keep the file's size and time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
