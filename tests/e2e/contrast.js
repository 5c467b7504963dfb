// Evaluates to each visible text of the page with its WCAG contrast ratio.
(() => {
  // A canvas resolves any CSS colour, and blends translucent ones.
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };

  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = "Canvas";
  const paper = getComputedStyle(probe).color;
  probe.remove();

  const found = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const { data, parentElement } = texts.currentNode;
    if (!data.trim() || !parentElement.checkVisibility()) continue;
    const styles = [];
    for (let element = parentElement; element; element = element.parentElement) {
      styles.unshift(getComputedStyle(element));
    }
    const behind = [paper, ...styles.map((style) => style.backgroundColor)];
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    const ink = `color-mix(in srgb, ${styles.at(-1).color} ${opacity * 100}%, transparent)`;
    const [back, fore] = [luminance(behind), luminance([...behind, ink])];
    const ratio = (Math.max(back, fore) + 0.05) / (Math.min(back, fore) + 0.05);
    found.push({ text: data.trim(), ratio, lightOnDark: fore > back });
  }
  return found;
})();
