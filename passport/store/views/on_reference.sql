-- The cells on each class's reference problem.
FROM in_force AS f
SEMI JOIN classes AS c ON (f.kernel_class = c.kernel_class AND f.op = c.op AND f.size = c.reference_size)
WHERE dtype = 'float32' AND (m IS NULL OR (m = k AND k = n))
