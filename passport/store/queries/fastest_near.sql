-- $1: a class, or NULL for all. $2: a dtype. $3: a size, or NULL for each class's reference.
-- $4: an op of that class, or NULL for the one that ranks it.
SELECT f.*
FROM fastest_by_size AS f JOIN classes AS c USING (kernel_class)
WHERE kernel_class = coalesce($1, kernel_class) AND f.op = coalesce($4, c.op) AND dtype = $2
    AND (m IS NULL OR (m = k AND (k = n OR f.op = 'gemv')))
QUALIFY 1 = row_number() OVER (
    PARTITION BY kernel_class ORDER BY abs(ln(size / coalesce($3::BIGINT, reference_size))), size DESC
)
ORDER BY kernel_class
