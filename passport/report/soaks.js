// Speed under lasting load: each device's newest soak.

const SOAK_DOUBTS = {shared: "disturbed by another process", short: "too short to judge"};

function drawSoaks({fleet, ids, device: selected}) {
  const rows = fleet.soaks.filter(soak => ids.has(soak.device_id)), deviceOf = soak => fleet.byId.get(soak.device_id);
  $("soaks-section").hidden = !rows.length;
  const drawn = rows.filter((soak, i) => soak.curve && soak.burst && (i < FIRST_ROWS || deviceOf(soak) === selected));
  // As shares, so that a CPU and a GPU fit on one axis.
  plot("soak-curves", "soaks", drawn.map(soak => {
    const device = deviceOf(soak), [times, speeds] = soak.curve, color = colourOf(device.model);
    return {
      name: plotText(device.label), x: times, y: speeds.map(speed => speed / soak.burst), customdata: times.map(() => device.id),
      text: speeds.map((speed, i) => `${plotText(device.label)}<br>after ${duration(times[i])}: ${rate(speed, "GFLOP/s")}`),
      mode: times.length > 1 ? "lines" : "markers", line: {color, width: device === selected ? 3 : 1.5}, marker: {color},
    };
  }), {
    height: 260, xaxis: {title: {text: "time under load"}, ticksuffix: " s", rangemode: "tozero"},
    yaxis: {title: {text: "share of its first speed"}, tickformat: ".0%", rangemode: "tozero"},
  });
  const share = (soak, of) => soak[of] && soak.lasting != null ? soak.lasting / soak[of] : null;
  fill("soaks", drawn.length < rows.length && note(`The chart has ${drawn.length} of ${count(rows.length, "soak")}: the worst, and the selected device's.`), table({
    sort: "sort-soaks", rows, key: soak => soak.device_id, deviceOf, selected,
    columns: filledColumns([
      deviceColumn(deviceOf), numberColumn("soaked", s => s.duration_s, duration), numberColumn("lasting speed", s => s.lasting, speed => rate(speed, "GFLOP/s")),
      numberColumn("of first speed", s => share(s, "burst"), percent), numberColumn("of peers", s => share(s, "peers"), percent),
      numberColumn("hottest", s => s.max_temperature_c, orEmpty(degrees => `${Math.round(degrees)} °C`)), {title: "throttled", value: s => s.throttled},
      numberColumn("wrong results", s => s.wrong || null, figure), {title: "note", value: s => SOAK_DOUBTS[s.doubt]}, ageColumn(s => s.at),
    ], rows),
  }));
}
