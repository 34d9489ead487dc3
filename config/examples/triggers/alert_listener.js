// Averages windows of 5 points, and writes an average outside the bounds to both sinks.

let lo = 0;
let hi = 0;

/** @param {Attributes} attributes */
function onCreate(attributes) {
  lo = attributes.getDouble("lo");
  hi = attributes.getDouble("hi");
}

const fives = createWindow({ size: 5, step: 5 }, (points) => {
  const value = points.reduce((sum, point) => sum + point.value, 0) / points.length;
  if (value >= lo && value <= hi) return;
  for (const sink of ["local", "remote"]) {
    emit({ device: "root.alerting", measurement: sink, timestamp: points[0].timestamp, value }, sink);
  }
});

/** @param {Point<number>} point */
function fire(point) {
  fives.add(point);
}
