-- Computed once. Where each device stands, from its passports and the verdicts on it.
WITH history AS (
    SELECT
        device_id,
        -- arg_max passes over NULL, which is what a check gives for the facts that it cannot know.
        arg_max(node, measured_at) AS node,
        arg_max(ray_node_id, measured_at) AS ray_node_id,
        arg_max(device_kind, measured_at) AS device_kind,
        arg_max(device_model, measured_at) AS device_model,
        arg_max(present, measured_at) AS present,
        arg_max(namesake, measured_at) AS namesake,
        arg_max(cores, measured_at) AS cores,
        arg_max(coalesce(logical_cores, cores), measured_at) AS machine_cores,
        arg_max(memory_bytes, measured_at) AS memory_bytes,
        arg_max(driver_version, measured_at) AS driver_version,
        arg_max(coalesce(len(throttle_reasons), 0) > 0, measured_at) FILTER (ok_cells > 0) AS throttled,
        -- Its last two probes measured some cells, and failed on others.
        coalesce(
            arg_max(status = 'failed' AND ok_cells > 0, measured_at, 2) FILTER (status <> 'not_probed') = [true, true], false
        ) AS fails_in_part,
        min(measured_at) AS first_seen,
        max(measured_at) FILTER (present) AS last_seen,
        max(measured_at) FILTER (ok_cells > 0) AS last_ok_at,
        (max(measured_at, 3) FILTER (failed))[3] AS third_failure_at,
        -- The words of passport.kernels.driver.DriverHangError. One hang is enough.
        max(measured_at) FILTER (present AND reason LIKE '%NVIDIA driver gave no answer%') AS hung_at,
        arg_max(reason, measured_at) FILTER (present AND reason LIKE '%NVIDIA driver gave no answer%') AS hang,
        arg_max(coalesce(reason, status), measured_at) FILTER (failed) AS error
    -- A busy probe neither adds to the failures nor clears them. One that found the device gone makes it missing.
    FROM (SELECT *, status IN ('failed', 'timeout') AND ok_cells = 0 AND present AS failed FROM landmarks)
    GROUP BY device_id
),
verdicts AS (
    SELECT
        device_id,
        arg_max(action, recorded_at) FILTER (action IN ('quarantine', 'release')) = 'quarantine' AS quarantined,
        arg_max(state, recorded_at) FILTER (state IN ('healthy', 'suspect', 'slowed', 'degraded')) AS health,
        arg_max(state, recorded_at) AS stored_state,
        arg_max_null(reason, recorded_at) AS reason,
        max(recorded_at) FILTER (action = 'retire') AS retired_at,
        max(recorded_at) FILTER (action = 'accept') AS accepted_at,
        max(recorded_at) FILTER (action = 'release') AS released_at,
        max(recorded_at) FILTER (action = 'doubt') AS doubted_at
    FROM stored_verdicts
    GROUP BY device_id
),
-- Only a finished sweep of the whole cluster can vouch for an absence.
roll_call AS (SELECT max(started_at) AS roll_call_at FROM stored_sweeps WHERE whole_cluster AND finished_at IS NOT NULL)
SELECT
    *,
    coalesce(NOT present OR last_seen < roll_call_at, false) AS absent,
    coalesce(retired_at > coalesce(last_seen, first_seen), false) AS retired,
    CASE
        WHEN third_failure_at > coalesce(last_ok_at, '-infinity') THEN third_failure_at
        WHEN hung_at >= coalesce(last_ok_at, '-infinity') THEN hung_at
    END AS failing_since,
    failing_since IS NOT NULL AS failing,
    CASE failing_since WHEN third_failure_at THEN 'its last three probes failed: ' || error WHEN hung_at THEN hang END AS failure,
    CASE
        WHEN retired THEN 'retired'
        WHEN quarantined THEN 'quarantined'
        WHEN absent THEN 'missing'
        WHEN failing THEN 'failing'
        WHEN last_ok_at IS NULL THEN 'unmeasured'
        ELSE coalesce(health, 'healthy')
    END AS state,
    state NOT IN ('quarantined', 'failing', 'missing', 'retired') AS usable,
    -- MAX_AGE_S of passport.model.panel. A device that is not usable has a worse fault to be told of.
    to_timestamp(epoch(now()) - 7 * 86400) AS stale_before,
    usable AND coalesce(last_ok_at, first_seen) < stale_before AS stale
FROM history LEFT JOIN verdicts USING (device_id), roll_call
