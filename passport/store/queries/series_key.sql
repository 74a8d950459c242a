-- A series is one cell of one device.
CREATE MACRO IF NOT EXISTS series_key(r) AS
hash(r.device_id, r.op, r.dtype, r.size, r.m, r.k, r.n, r.backend, r.kernel, r.revision, r.threads)
