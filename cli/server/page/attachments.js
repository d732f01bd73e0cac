// The images that go with the next message.

import { input, make, part } from "./dom.js";
import { bytes } from "./format.js";

/** In base64, this much still leaves room in the server's largest body. */
const MOST_BYTES = 16 * 1024 * 1024;

/** @typedef {{name: string, url: string, size: number}} Image */

/** @type {Image[]} */
let images = [];

export const attached = () => images;

/** @param {Image[]} next */
export function setAttached(next) {
  images = next;
  const chip = (/** @type {Image} */ image) => {
    const onclick = () => {
      setAttached(images.filter((other) => other !== image));
      part("message").focus();
    };
    return make("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, `${image.name} ×`);
  };
  part("attachments").replaceChildren(...images.map(chip));
}

/** @type {(file: File) => Promise<string | null>} */
const dataUrl = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(typeof reader.result === "string" ? reader.result : null);
    reader.readAsDataURL(file);
  });

/** Returns why the file was not attached, or nothing. */
async function attach(/** @type {File} */ file) {
  if (!input("image").accept.split(",").includes(file.type)) return `${file.name} is not a PNG or a JPEG.`;
  if (images.reduce((sum, { size }) => sum + size, file.size) > MOST_BYTES)
    return `A message's images may take ${bytes(MOST_BYTES)}, and ${file.name} is past that.`;
  const url = await dataUrl(file);
  if (!url) return `${file.name} cannot be read.`;
  setAttached([...images, { name: file.name, url, size: file.size }]);
  return "";
}

/** @param {(problems: string) => void} report */
export function setUpAttachments(report) {
  part("attach").onclick = () => input("image").click();
  input("image").onchange = async () => {
    const problems = [];
    for (const file of [...(input("image").files ?? [])]) problems.push(await attach(file));
    input("image").value = "";
    report(problems.filter(Boolean).join(" "));
  };
}
