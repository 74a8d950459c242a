SELECT
    *,
    coalesce(
        labels['node.kubernetes.io/instance-type'], labels['ray.io/instance-type'],
        labels['instance-type'], labels['ray.io/node-group']
    ) AS instance_type
FROM stored_passports
