// Keeps a meter's total rising when its counter is reset, and adds what was used since the last reading.

/** @param {Point<number>} point */
function fire(point) {
  if (point.value < 0) return point.drop();

  const meter = (state[point.series] ??= { last: point.value, offset: 0 });
  const wasReset = point.value < meter.last;
  if (wasReset) meter.offset += meter.last;
  emit({ ...point, measurement: "used", value: wasReset ? point.value : point.value - meter.last });
  meter.last = point.value;
  point.value += meter.offset;
}
