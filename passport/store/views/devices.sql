SELECT
    device_id, node, ray_node_id, device_kind, device_model, state, usable,
    if(state = stored_state, reason, NULL) AS reason,
    first_seen, last_seen, last_ok_at, cores, memory_bytes, driver_version
FROM standing
