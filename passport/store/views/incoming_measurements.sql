SELECT sweep_id, measured_at, node, device_id, device_kind, device_model, unnest(cell)
FROM (SELECT *, unnest(cells) AS cell FROM incoming)
