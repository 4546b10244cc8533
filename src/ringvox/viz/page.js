// Draws what page.py packed. The camera is that of camera.py.
"use strict";
const find = name => document.querySelector(name);
const content = JSON.parse(find("#content").textContent);
const { frames, titles, voxelSize } = content;
const gl = find("#scene").getContext("webgl2", { preserveDrawingBuffer: true });
if (!gl) find("main").textContent = "This page needs WebGL 2. Switch it on, or write a PNG.";
const state = { camera: null, view: "", frame: 0, panels: [], playing: 0, queued: false };

// A cube is drawn as the three faces that look towards the eye, of two triangles each.
const VERTEX = `#version 300 es
in uvec4 item;
uniform vec3 corner; // from the eye
uniform mat3 axes;
uniform vec4 lens, light; // lens: the scale across and up, and the nearest and farthest depth
uniform float step, side, dot_size;
uniform sampler2D palette;
out vec3 colour;
out vec2 across;
void main() {
  vec4 own = texelFetch(palette, ivec2(item.w, 0), 0);
  vec3 place = corner + vec3(item.xyz) * step, offset;
  int face = gl_VertexID / 6, vertex = gl_VertexID % 6;
  across = side > 0. ? vec2(vertex & 1, vertex == 2 || vertex > 3) * 2. - 1. : vec2(0);
  offset[face] = place[face] > 0. ? -1. : 1.;
  offset[(face + 1) % 3] = across.x;
  offset[(face + 2) % 3] = across.y;
  vec3 seen = (place + offset * side / 2.) * axes;
  float depth = (seen.z * (lens.w + lens.z) - 2. * lens.w * lens.z) / (lens.w - lens.z);
  gl_Position = own.a > 0. ? vec4(seen.xy * lens.xy, depth, seen.z) : vec4(2, 2, 2, 1);
  gl_PointSize = dot_size;
  colour = own.rgb * (side > 0. ? light[face] : 1.);
}`;
const FRAGMENT = `#version 300 es
precision highp float;
uniform vec4 light;
in vec3 colour;
in vec2 across;
out vec4 result;
void main() {
  vec2 pixel = fwidth(across);
  float edge = float(any(greaterThan(abs(across), 1. - pixel * .6)));
  result = vec4(colour * mix(1., light.w, edge * (1. - smoothstep(.2, .8, length(pixel)))), 1);
}`;

const program = gl.createProgram();
for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
  const shader = gl.createShader(kind);
  gl.shaderSource(shader, source);
  gl.compileShader(shader);
  gl.attachShader(program, shader);
}
gl.bindAttribLocation(program, 0, "item");
gl.linkProgram(program);
gl.useProgram(program);
gl.enable(gl.DEPTH_TEST);
gl.enableVertexAttribArray(0);
gl.vertexAttribDivisor(0, voxelSize ? 1 : 0);
gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
const uniform = name => gl.getUniformLocation(program, name);
const buffers = titles.map(() => gl.createBuffer());
const palette = new Uint8Array(4 * 512);

async function unpack(panel) {
  const bytes = Uint8Array.from(atob(panel.content), letter => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const differences = new Uint16Array(await new Response(stream).arrayBuffer());
  const count = differences.length / 4, rows = new Uint16Array(4 * count);
  for (let column = 0; column < 4; column++)
    for (let row = 0, value = 0; row < count; row++)
      rows[4 * row + column] = value = (value + differences[column * count + row]) & 0xffff;
  return { ...panel, rows, count };
}

async function showFrame(number) {
  find("#seek").value = state.frame = number;
  const frame = frames[number], panels = await Promise.all(frame.panels.map(unpack));
  if (state.frame !== number) return;
  state.panels = panels;
  panels.forEach(({ rows }, place) => {
    gl.bindBuffer(gl.ARRAY_BUFFER, buffers[place]);
    gl.bufferData(gl.ARRAY_BUFFER, rows, gl.STATIC_DRAW);
  });
  draw();
  find("h1").textContent = frame.title;
  const seconds = (frame.time - frames[0].time).toFixed(1);
  find("#place").textContent = `${number + 1} of ${frames.length}, at ${seconds} s`;
}

function axesOf({ yaw, pitch }) {
  const [x, y, level, down] = [Math.cos(yaw), Math.sin(yaw), Math.cos(pitch), Math.sin(pitch)];
  return [[y, -x, 0], [x * down, y * down, level], [x * level, y * level, -down]];
}

// A panel's size in CSS pixels, and how many of them a metre has at the target.
function layout() {
  const width = find("main").clientWidth / titles.length, height = find("main").clientHeight;
  const scale = Math.min(height, width / content.aspect) / 2 / state.camera.half_height;
  return { width, height, scale };
}

function draw() {
  const { camera } = state, { width, height, scale } = layout(), axes = axesOf(camera);
  for (const canvas of document.querySelectorAll("canvas")) {
    const size = [width * titles.length, height].map(each => Math.round(each * devicePixelRatio));
    if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  }
  const distance = camera.half_height / camera.half_angle, reach = 40 * camera.half_height + 200;
  const eye = camera.target.map((value, axis) => value - axes[2][axis] * distance);
  const nearest = Math.max(distance - reach, distance / 50), focal = 2 * scale * distance;
  gl.clearColor(1, 1, 1, 1);
  gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
  gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, 512, 1, 0, gl.RGBA, gl.UNSIGNED_BYTE, palette);
  gl.uniformMatrix3fv(uniform("axes"), false, axes.flat());
  gl.uniform4f(uniform("lens"), focal / width, focal / height, nearest, distance + reach);
  gl.uniform4fv(uniform("light"), content.light);
  gl.uniform1f(uniform("side"), voxelSize);
  gl.uniform1f(uniform("dot_size"), 2 * devicePixelRatio);
  state.panels.forEach(({ corner, step, count }, place) => {
    const pixels = gl.drawingBufferWidth / titles.length;
    gl.viewport(place * pixels, 0, pixels, gl.drawingBufferHeight);
    gl.uniform3fv(uniform("corner"), corner.map((value, axis) => value - eye[axis]));
    gl.uniform1f(uniform("step"), step);
    gl.bindBuffer(gl.ARRAY_BUFFER, buffers[place]);
    gl.vertexAttribIPointer(0, 4, gl.UNSIGNED_SHORT, 0, 0);
    if (voxelSize) gl.drawArraysInstanced(gl.TRIANGLES, 0, 18, count);
    else gl.drawArrays(gl.POINTS, 0, count);
  });
  drawMarks(axes);
}

// Each panel's title; and from above, a scale and an arrow from the sensor.
function drawMarks(axes) {
  const pen = find("#marks").getContext("2d"), { width, height, scale } = layout();
  const write = (text, x, y) => { pen.strokeText(text, x, y); pen.fillText(text, x, y); };
  const most = width / 4 / scale, power = 10 ** Math.floor(Math.log10(most));
  const metres = power * [5, 2, 1].find(times => times * power <= most);
  const along = axis => -axis.reduce((sum, each, n) => sum + each * state.camera.target[n], 0);
  pen.reset();
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "14px system-ui, sans-serif", strokeStyle: "white", lineWidth: 3 });
  for (const title of titles) {
    write(title, 12, 20);
    if (state.view === "above") {
      pen.fillRect(20, height - 20, metres * scale, 3);
      write(`${+metres.toPrecision(1)} m`, 20, height - 28);
      let [x, y] = [width / 2 + along(axes[0]) * scale, height / 2 - along(axes[1]) * scale];
      if (content.shifted || x < 0 || x > width || y < 0 || y > height)
        [x, y] = [width - 90, height - 60];
      write("ahead", x + 12, y + 14);
      pen.save();
      pen.translate(x, y);
      pen.rotate(state.camera.yaw - content.heading);
      const arrow = new Path2D("M-2 0V-28H-7L0 -45L7 -28H2V0Z");
      pen.stroke(arrow);
      pen.fill(arrow);
      pen.restore();
    }
    pen.translate(width, 0);
  }
}

function redraw() {
  if (!state.queued) requestAnimationFrame(() => { state.queued = false; draw(); });
  state.queued = true;
}

function look(view) {
  Object.assign(state, { view, camera: structuredClone(content.cameras[view]) });
  for (const name in content.cameras) find(`#${name}`).ariaPressed = name === view;
  redraw();
}

// In real time, unless drawing takes longer. A gap in the drive is cut to a second.
async function play(on) {
  const run = state.playing = on ? performance.now() : 0;
  find("#play").textContent = on ? "Pause" : "Play";
  while (run && state.playing === run) {
    const next = (state.frame + 1) % frames.length;
    const seconds = Math.min(Math.abs(frames[next].time - frames[state.frame].time), 1);
    await Promise.all([showFrame(next), new Promise(done => setTimeout(done, 1000 * seconds))]);
    await new Promise(requestAnimationFrame);
    if (state.playing === run && next === frames.length - 1) play(false);
  }
}

for (const [entry, name, colour] of content.legend) {
  const [label, box, patch] = ["label", "input", "i"].map(tag => document.createElement(tag));
  palette.set([...colour, 255], 4 * entry);
  Object.assign(box, { type: "checkbox", checked: true });
  box.onchange = () => { palette[4 * entry + 3] = 255 * box.checked; redraw(); };
  patch.style.background = `rgb(${colour})`;
  label.append(box, patch, name);
  find("#legend").append(label);
}
find("main").onpointerdown = event => event.target.setPointerCapture(event.pointerId);
find("main").oncontextmenu = event => event.preventDefault();
find("main").onpointermove = ({ buttons, shiftKey, movementX, movementY }) => {
  const { camera } = state, [right, up] = axesOf(camera), { scale } = layout();
  if (!buttons) return;
  if (shiftKey || buttons > 1) {
    const moved = axis => (up[axis] * movementY - right[axis] * movementX) / scale;
    camera.target = camera.target.map((value, axis) => value + moved(axis));
  } else {
    camera.yaw -= movementX / 200;
    if (state.view !== "above")
      camera.pitch = Math.min(Math.max(camera.pitch + movementY / 200, -0.2), Math.PI / 2);
  }
  redraw();
};
find("main").addEventListener("wheel", event => {
  event.preventDefault();
  state.camera.half_height *= Math.exp(Math.max(Math.min(event.deltaY / 800, 0.4), -0.4));
  redraw();
}, { passive: false });
for (const name in content.cameras) find(`#${name}`).onclick = () => look(name);
find("#player").hidden = frames.length < 2;
find("#play").onclick = () => play(!state.playing);
find("#seek").max = frames.length - 1;
find("#seek").oninput = event => { play(false); showFrame(+event.target.value); };
look(content.view);
new ResizeObserver(redraw).observe(find("main"));
showFrame(0);
