-- Format version 1. A published file holds exactly one of these tables.

CREATE TABLE measurements_schema (
    sweep_id VARCHAR, measured_at TIMESTAMPTZ, node VARCHAR,
    device_id VARCHAR, device_kind VARCHAR, device_model VARCHAR,
    kernel_class VARCHAR, op VARCHAR, dtype VARCHAR, size BIGINT, m BIGINT, k BIGINT, n BIGINT,
    backend VARCHAR, kernel VARCHAR, revision VARCHAR, threads INTEGER,
    status VARCHAR, reason VARCHAR,
    latency_s FLOAT, round_trip_s FLOAT, spread_s FLOAT, samples INTEGER,
    throughput FLOAT, throughput_unit VARCHAR, max_rel_error FLOAT, shared BOOLEAN
);

CREATE TABLE passports_schema (
    sweep_id VARCHAR, measured_at TIMESTAMPTZ, node VARCHAR, ray_node_id VARCHAR, namesake BOOLEAN,
    device_id VARCHAR, device_kind VARCHAR, device_model VARCHAR,
    status VARCHAR, reason VARCHAR, present BOOLEAN, ok_cells INTEGER, shared BOOLEAN,
    memory_bytes BIGINT, arch VARCHAR, isa VARCHAR[], cores INTEGER, logical_cores INTEGER,
    efficiency_cores INTEGER, cpu_quota DOUBLE, numa_nodes INTEGER, cache_bytes BIGINT[],
    compute_capability DOUBLE, pci_bus_id VARCHAR, driver_version VARCHAR,
    versions MAP(VARCHAR, VARCHAR), labels MAP(VARCHAR, VARCHAR),
    copy_bytes_per_s DOUBLE, copy_one_thread_bytes_per_s DOUBLE,
    to_device_bytes_per_s DOUBLE, to_host_bytes_per_s DOUBLE,
    pinned_to_device_bytes_per_s DOUBLE, pinned_to_host_bytes_per_s DOUBLE,
    clock_mhz INTEGER, max_clock_mhz INTEGER, memory_clock_mhz INTEGER, temperature_c DOUBLE,
    power_w DOUBLE, power_limit_w DOUBLE, throttle_reasons VARCHAR[],
    ecc_corrected BIGINT, ecc_uncorrected BIGINT, remapped_rows INTEGER,
    pcie_width INTEGER, pcie_generation INTEGER
);

CREATE TABLE sweeps_schema (
    sweep_id VARCHAR, panel VARCHAR, whole_cluster BOOLEAN,
    started_at TIMESTAMPTZ, finished_at TIMESTAMPTZ, nodes INTEGER,
    troubles STRUCT(node VARCHAR, device_id VARCHAR, status VARCHAR, reason VARCHAR)[],
    classes STRUCT(kernel_class VARCHAR, op VARCHAR, reference_size BIGINT, exponent DOUBLE)[], batch VARCHAR
);

CREATE TABLE task_runs_schema (
    recorded_at TIMESTAMPTZ, function VARCHAR, code_hash VARCHAR, kernel_class VARCHAR, dtype VARCHAR,
    device_model VARCHAR, threads INTEGER, size_class INTEGER,
    runs BIGINT, size DOUBLE, mean_s DOUBLE, correction DOUBLE, output_bytes DOUBLE
);

CREATE TABLE benches_schema (
    recorded_at TIMESTAMPTZ, node VARCHAR, instance_type VARCHAR,
    device_id VARCHAR, device_kind VARCHAR, device_model VARCHAR,
    function VARCHAR, code_hash VARCHAR, revision VARCHAR, arguments VARCHAR, arguments_hash VARCHAR,
    kernel_class VARCHAR, dtype VARCHAR, size DOUBLE, threads INTEGER,
    status VARCHAR, reason VARCHAR,
    latency_s DOUBLE, round_trip_s DOUBLE, spread_s DOUBLE, samples INTEGER, shared BOOLEAN,
    runs_per_s DOUBLE, output_bytes DOUBLE
);

CREATE TABLE verdicts_schema (
    recorded_at TIMESTAMPTZ, device_id VARCHAR, node VARCHAR, action VARCHAR, state VARCHAR, reason VARCHAR
);

CREATE TABLE findings_schema (
    recorded_at TIMESTAMPTZ, device_id VARCHAR, node VARCHAR, kind VARCHAR, kernel_class VARCHAR,
    found_at TIMESTAMPTZ, since TIMESTAMPTZ, ratio DOUBLE, cause VARCHAR, evidence VARCHAR[], active BOOLEAN
);

-- A row is the track of a series or, if it names a `reading`, a row of recent_readings.
CREATE TABLE baselines_schema (
    hashed UBIGINT,
    device_id VARCHAR, op VARCHAR, dtype VARCHAR, size BIGINT, m BIGINT, k BIGINT, n BIGINT,
    backend VARCHAR, kernel VARCHAR, revision VARCHAR, threads INTEGER,
    "count" INTEGER, level FLOAT, squares FLOAT, jitter FLOAT, "last" FLOAT, slow INTEGER, fast INTEGER, wrong INTEGER,
    last_at DOUBLE, normal_at DOUBLE, since DOUBLE, accepted_at DOUBLE,
    sweep_id VARCHAR, measured_at TIMESTAMPTZ, node VARCHAR, reading VARCHAR, value DOUBLE, core INTEGER, note VARCHAR
);
