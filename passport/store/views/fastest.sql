SELECT f.*
FROM fastest_by_size AS f
JOIN classes AS c ON (f.kernel_class, f.op, f.size) = (c.kernel_class, c.op, c.reference_size)
WHERE dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
ORDER BY f.kernel_class
