SELECT
    device_id, node, ray_node_id, device_kind, device_model, state, usable, stale,
    CASE state WHEN 'failing' THEN failure WHEN stored_state THEN reason END AS reason,
    first_seen, last_seen, last_ok_at, cores, memory_bytes, driver_version
FROM standing
