// Starts Swagger UI. It keeps a key in memory only, so a reload forgets it.

const spec = await (await fetch("openapi.json")).json();
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }]; // with the path prefix of any proxy

SwaggerUIBundle({
  spec,
  dom_id: "#reference",
  validatorUrl: null, // by default it is on another site
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
});
